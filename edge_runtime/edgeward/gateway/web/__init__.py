"""The read-only web page, `/metrics` and `/health`. docs/page.md describes them."""
