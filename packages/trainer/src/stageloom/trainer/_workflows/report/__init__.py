"""`stageloom report`: one HTML page with no scripts and no links. Nothing here imports torch."""
