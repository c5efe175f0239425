"""Images, text and the built-in samples."""
