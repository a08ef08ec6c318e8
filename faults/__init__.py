"""One folder for each family of faults. `registry` lists them."""
