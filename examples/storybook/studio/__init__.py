"""What runs inside each actor: the pipeline that turns one text into one book."""
