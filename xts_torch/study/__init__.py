"""Studies: data sets x models x seeds from one file. `xts run` is their interface."""
