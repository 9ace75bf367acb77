"""Read users' series: any dataset, and their files."""
