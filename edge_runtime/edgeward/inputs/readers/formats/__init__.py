"""One module for each input format. `registry.FORMATS` lists them."""
