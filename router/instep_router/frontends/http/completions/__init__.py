"""OpenAI's chat completions and completions, with the routes that describe the model."""
