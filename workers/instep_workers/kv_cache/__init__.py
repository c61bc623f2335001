"""Position tables, the pages and slots that they hold, and the prefix cache."""
