"""Compute the loss and take optimiser steps within a memory plan."""
