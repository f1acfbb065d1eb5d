"""Lists of problems, as spreadsheets and other tools write them."""
