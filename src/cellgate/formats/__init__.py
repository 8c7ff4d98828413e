"""Tables from foreign operators to our layers, and back. Foreign conventions end here."""
