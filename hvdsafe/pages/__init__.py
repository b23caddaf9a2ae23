"""Reports and their sums as web pages, each in one file that needs no network and runs no script."""
