"""`instep check`: tries this machine on random weights, with no Ray, network or model file."""
