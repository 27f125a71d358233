"""`hf-sfod report`: one HTML page that shows what a run changed."""
