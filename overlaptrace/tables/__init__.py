"""From raw events to each rank's tables: the store, the classifier, steps and labels."""
