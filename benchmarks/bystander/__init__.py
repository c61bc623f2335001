"""How long a stream pauses, and how much memory the router takes, beside heavy requests."""
