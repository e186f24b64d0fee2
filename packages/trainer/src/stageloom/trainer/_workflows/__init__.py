"""What the commands do besides training: measuring, planning, sweeping, exporting and reporting."""
