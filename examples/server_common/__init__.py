"""What the embedding server and the language-model server share."""
