"""The operations that programs are made of. Each draws its actions from a picture's size alone."""
