"""From a float tower and a few memes to an INT8 tower: rotate, smooth, round."""
