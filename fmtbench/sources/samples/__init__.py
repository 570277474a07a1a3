"""What every source gives: its samples, their fields, classes and boxes."""
