"""Megatron's .bin and .idx files, read and written."""
