"""What the video tasks share: pairs of frames, and operations on images."""
