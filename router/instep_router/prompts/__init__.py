"""From text, chats and images to token ids."""
