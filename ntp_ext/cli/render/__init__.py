"""Tables, pictures and progress, as the commands show them."""
