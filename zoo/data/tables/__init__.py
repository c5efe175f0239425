"""Tables of labels, whatever their samples are."""
