"""Reading prompt files, and building them from corpora, fact tables and tasks."""
