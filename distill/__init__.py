"""Training and measuring a converted model. Importing this package loads no torch."""
