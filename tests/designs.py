"""Designs for the tests of internal functions."""

from optreg.design.planning import DesignOptions, plan_design


def create_builder(data, response=None, **options):
    return plan_design(data, response, DesignOptions(**options))


def build_design(data, response=None, **options):
    return create_builder(data, response, **options).build()
