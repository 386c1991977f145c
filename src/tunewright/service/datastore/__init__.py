"""The Data Store: repositories of files, behind the routes of the Hugging Face hub."""
