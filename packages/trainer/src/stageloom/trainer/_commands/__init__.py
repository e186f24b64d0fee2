"""The subcommands. They import torch only when they run, so that help is quick."""
