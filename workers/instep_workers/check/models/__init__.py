"""Small random models and drafters with the real structure, for the check and the tests."""
