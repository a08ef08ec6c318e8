"""The edits that codemods share."""
