"""Actors on threads or Ray workers, whose steps a learner pulls into its memory."""
