"""What an observed run adds: each operation, each tensor's history, and each gradient's fate."""
