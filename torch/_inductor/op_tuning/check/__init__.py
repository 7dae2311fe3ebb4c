"""Makes up inputs, and compares each candidate with the reference on them."""
