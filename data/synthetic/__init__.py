"""Training sequences with needles: facts to find again."""
