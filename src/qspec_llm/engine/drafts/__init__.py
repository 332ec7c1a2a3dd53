"""Where drafts come from, with one file for each source."""
