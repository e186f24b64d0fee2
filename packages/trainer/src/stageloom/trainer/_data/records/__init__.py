"""Recognising a record: its columns, its messages and its shape."""
