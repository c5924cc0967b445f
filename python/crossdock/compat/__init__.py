"""Other libraries' interfaces, on Crossdock."""
