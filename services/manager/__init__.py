"""Admits submissions, repairs drift, rates models and retires the weak."""
