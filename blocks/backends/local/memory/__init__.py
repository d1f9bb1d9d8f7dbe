"""Estimates from a model's config whether training will fit, without torch and without the weights."""
