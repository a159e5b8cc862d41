"""The Nyström basis on a GPU. Nothing here is imported until `device="cuda"` is asked for."""
