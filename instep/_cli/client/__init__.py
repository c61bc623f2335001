"""The subcommands that call a running server: `chat`, `status`, `top`, `drain` and `scale`."""
