"""Searches for the best subset of terms, and their results."""

from optreg.selection.result import SearchResult, SearchResults
from optreg.selection.searching import MethodComparison, compare_methods, search

__all__ = ["MethodComparison", "SearchResult", "SearchResults", "compare_methods", "search"]
