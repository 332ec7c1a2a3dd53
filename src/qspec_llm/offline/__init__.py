"""Jobs that answer a file of prompts."""
