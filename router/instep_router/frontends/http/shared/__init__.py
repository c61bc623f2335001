"""What the HTTP APIs share: reading a body, and sending an answer or an error."""
