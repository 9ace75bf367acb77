"""Users' own series, and the file formats that they come in."""
