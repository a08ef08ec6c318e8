"""An abstract interpreter that follows tensors through a program's source.

Every fact that it keeps is certain. Where a `bool | None` answers a question, None is "unknown".
"""
