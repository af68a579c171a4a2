"""`export`: a conversion as a stock architecture, which engines run with no plugin and no remote code."""
