"""What runs on one device: checkpoint readers, the decoder, the page pool and the stage."""
