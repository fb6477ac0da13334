"""Reading data from files: `layouts` finds the samples, and `formats` decodes them."""
