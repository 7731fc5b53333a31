"""First-boot setup. Boards flashed from one image are identical, so each generates its name and secrets."""
