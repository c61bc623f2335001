"""What Ray and the router cost, measured with a model that costs nothing."""
