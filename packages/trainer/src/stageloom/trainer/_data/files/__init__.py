"""Finding the files that data.path names, and reading each format as text or records."""
